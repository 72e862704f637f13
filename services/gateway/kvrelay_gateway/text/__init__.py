"""Between text and tokens: prompts on the way in, and replies on the way out."""
