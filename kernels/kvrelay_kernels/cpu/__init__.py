"""The C backends: one library, with the instruction set chosen at run time."""
