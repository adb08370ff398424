"""Bytes in and out. `Location` names a file in any `Store`, so nothing above asks where bytes are."""
