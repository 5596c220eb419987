"""From texts and conversations to token ids."""
