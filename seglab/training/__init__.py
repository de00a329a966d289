"""Models, losses, schedules and the runs that train them."""
