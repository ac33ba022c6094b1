"""The `fuser-dist` command. Each subcommand is a module with `add_arguments` and `main`."""
