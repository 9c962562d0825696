def register(plugins):
    plugins.add_handler("echo", lambda message: message)
