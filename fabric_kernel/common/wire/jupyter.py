"""What both ends of the relay know of Jupyter's protocol."""

PROTOCOL = "5.3"
DELIMITER = b"<IDS|MSG>"
FLOODING = frozenset({"stream", "display_data", "update_display_data", "clear_output", "comm_msg"})
"""The messages that one cell can send without end. Only these are ever left out."""
CHART_TYPE = "application/vnd.fabric.chart+json"
ANNOUNCE_WIDGETS = "fabric_widgets_request"
"""On the control channel, which answers while a cell runs."""
