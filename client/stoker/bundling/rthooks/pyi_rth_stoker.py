"""A runtime hook that lets a bundled app's executable act as any of Stoker's own processes.

A bundle has no separate interpreter, so Stoker starts the app's executable with a flag. This hook
runs before the app's script. If it sees the flag, it runs the requested module instead.
"""


def _run_requested_module() -> None:
    # Import locally, because a hook shares its globals with the app's script.
    import runpy
    import sys
    import traceback

    flag = vars(sys)["stoker_module_flag"] = "--stoker-module"  # `module_command` reads this.
    children = ("stoker_engine.store.background", "stoker_engine.backend.quantizer")
    modules = ("stoker_engine", *children, "stoker.supervision.daemon")
    match sys.argv[1:]:
        case [given, module, *_] if given == flag and module in modules:
            del sys.argv[1:3]
            try:
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            except Exception:  # Uncaught, it would block a windowed bundle on an error dialog.
                traceback.print_exc()
                sys.exit(1)
            sys.exit()


_run_requested_module()
del _run_requested_module
