"""Declarations: tasks, signatures, handles and handlers. Both the driver and a body use them."""
