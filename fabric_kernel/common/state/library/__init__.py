"""What cells set inside installed libraries, found by evidence and not from a list of libraries.

`uses` finds the calls and assignments in a statement that may configure a library. Around such a statement,
`watcher` compares the library's objects (`survey`) and asks its getters. Each result is a `Setting`, whose
path (`paths`) leads to the same spot in another process. Other statements cost nothing, and the caches
that they fill are never mistaken for settings.
"""
