"""Azure's two services. They share a login."""
