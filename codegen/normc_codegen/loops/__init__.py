"""From passes to a loop IR, with its transforms, its vector math and its verifier."""
