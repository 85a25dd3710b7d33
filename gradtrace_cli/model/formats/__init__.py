"""Reads and writes .gtrace files. Whatever an older file lacks is filled in here, so no other code knows of one."""
