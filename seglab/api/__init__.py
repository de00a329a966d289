"""What each command does, as functions of a config or of overrides."""
