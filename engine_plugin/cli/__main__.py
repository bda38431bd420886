from engine_plugin.cli import main

main()
