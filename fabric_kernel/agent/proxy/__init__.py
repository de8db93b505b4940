"""The sandbox's end of the proxy. It carries bytes and reads no HTTP."""
