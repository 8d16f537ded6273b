"""Between text and tokens: chat templates, incremental decoding and the stop rules."""
