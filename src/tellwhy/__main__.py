from tellwhy.cli.app import main

main()
