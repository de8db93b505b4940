"""The link's wire format, which the host shares: frames, channels and the session that resumes."""
