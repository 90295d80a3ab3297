"""What the two processes of test_distributed.py run. They only report; the tests judge."""
