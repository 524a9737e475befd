"""From one session's output to the next: which run goes on, carrying the others, and staying under the cap."""
