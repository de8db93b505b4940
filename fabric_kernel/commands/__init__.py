"""Each `%fabric` command once: its arguments, action, result and rendering."""
