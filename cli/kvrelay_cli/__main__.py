from kvrelay_cli.main import main

main(prog_name="kvrelay")
