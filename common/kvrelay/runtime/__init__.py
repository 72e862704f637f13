"""What every service needs: settings, networking, tasks and errors."""
