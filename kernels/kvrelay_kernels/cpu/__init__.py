"""The C tiers: one library, with the instruction set chosen at run time."""
