"""Runs before a bundle's own script. In a child of Stoker's, it runs a module in that one's place.

A bundle has no interpreter to start, so its worker is the app's own executable.
"""


def _divert() -> None:
    # These are imported here, as a hook's globals become those of the app's script.
    import runpy
    import sys
    import traceback

    flag = vars(sys)["stoker_module_flag"] = "--stoker-module"  # `module_command` reads it there.
    match sys.argv[1:]:
        case [given, "stoker_engine" | "stoker.supervision.daemon" as module, *_] if given == flag:
            del sys.argv[1:3]
            try:
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            except Exception:  # A windowed bundle would show it in a dialog, and wait for a click.
                traceback.print_exc()
                sys.exit(1)
            sys.exit()


_divert()
del _divert
