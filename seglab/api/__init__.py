"""The Python functions behind seglab's commands. Each accepts a config or a list of overrides."""
