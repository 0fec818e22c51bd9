from easyfl_ext.cli.arguments import AddCommand


def add_commands(add: AddCommand) -> None:
    pass
