"""The conformance suite, behind `opdock conform`. Its Python modules are private."""
