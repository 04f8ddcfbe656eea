"""What it means to declare a verb of `Run`. Both the driver and a body use this."""
