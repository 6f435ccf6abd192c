"""Who is entitled to what: queues, gangs, and whom a request may evict."""
