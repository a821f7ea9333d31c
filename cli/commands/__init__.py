"""One module for each entry of `command_table.COMMANDS`; each exports `command`."""
