"""All that one object leads to, as a single run of the C pickler.

Segments (`bulk`) suit long containers of separate items. Where small objects are nested deeply, refer to each
other or have their own ways to be pickled, following them one by one is ten times slower than this. The
pickler's memo says afterwards which objects are inside, so other variables still share them.
"""
