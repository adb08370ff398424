"""Which columns hold what in each format of rows."""
