"""A request from its tokenization to its last token, including resumes."""
