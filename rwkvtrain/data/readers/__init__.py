"""From files to records, and from records to texts and conversations."""
