"""Rules of algebra that do less work than the program asks for, whether or not a kernel follows.

Each fires only where it is expected to pay by a wide margin. `driver` applies them to a graph.
"""
