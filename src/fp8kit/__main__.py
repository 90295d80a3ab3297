from fp8kit.cli import main

main()
