"""Every request that the host can make of the agent, with its arguments and its answer.

A module here declares the requests of the service with the same name. Each declaration is a function
without a body, and mypy checks both ends against it. The host checks each answer against the return
type, since a sandbox is not trusted. Raise `greeting.WIRE_VERSION` when a released one changes.
"""
