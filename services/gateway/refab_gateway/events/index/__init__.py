"""An index of the control stream, with which the gateway finds one job's events without reading all the others."""
