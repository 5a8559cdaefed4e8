"""The `tchebisr` command."""
