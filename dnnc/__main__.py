from dnnc.cli.main import main

main()
