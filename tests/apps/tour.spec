# One analysis, which is the slow part, makes both kinds of bundle.
found = Analysis(["tour.py"], hiddenimports=["echo_plugin"])
modules = PYZ(found.pure)
launcher = EXE(modules, found.scripts, name="tour", exclude_binaries=True, console=False)
COLLECT(launcher, found.binaries, found.datas, name="folder")
EXE(modules, found.scripts, found.binaries, found.datas, name="file", console=False)
