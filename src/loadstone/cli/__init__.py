"""The command line: arguments and rendering, no logic."""
