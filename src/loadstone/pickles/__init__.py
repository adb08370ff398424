"""The pickle machine, stand-ins, renames, and builders for well-known names."""
