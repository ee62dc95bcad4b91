"""Reading whole tables from one instant, and filling new ones from that."""
