"""Turns a sharded program into the program of one device, which is planned as any other."""
