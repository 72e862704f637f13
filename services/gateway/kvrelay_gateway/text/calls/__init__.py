"""Tool calls as models write them: the formats, and how each is read and enforced."""
