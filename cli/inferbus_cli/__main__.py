from inferbus_cli.main import main

main()
