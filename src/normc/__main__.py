from normc.cli import command_line

command_line()
