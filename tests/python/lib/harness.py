"""Runs a folder's *_test.py files, and reports each case in GoogleTest's XML for tools/test."""

import argparse
import sys
import unittest
from xml.etree import ElementTree

# Keeps Open MPI to this machine, and lets it run as root.
ONE_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm_rsh_agent": "",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


def slow(test):
    """Moves a method, or a whole class, to the suite `slow`."""
    test.is_slow = True
    return test


def cases_in(suite):
    for item in suite:
        yield from cases_in(item) if isinstance(item, unittest.TestSuite) else [item]


def is_slow(case):
    method = getattr(case, case.id().rpartition(".")[2], None)
    return getattr(case, "is_slow", False) or getattr(method, "is_slow", False)


def write_report(cases, result, path):
    """A case that never started, because its class could not be set up, shares that fate."""
    failed = {
        getattr(test, "test_case", test).id(): why for test, why in result.failures + result.errors
    }
    failed |= {test.id(): "it was expected to fail" for test in result.unexpectedSuccesses}
    skipped = {test.id() for test, _ in result.skipped + result.expectedFailures}
    skipped |= {case.id() for case in cases} - result.started
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="python")
    for full_name in dict.fromkeys([*(case.id() for case in cases), *failed]):
        group, _, name = full_name.rpartition(".")
        outcome = "skipped" if full_name in skipped else "completed"
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name, result=outcome)
        if full_name in failed:
            text = failed[full_name]
            printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
            ElementTree.SubElement(case, "failure").text = printable
    ElementTree.ElementTree(root).write(path)


class Result(unittest.TextTestResult):
    def startTestRun(self):
        self.started = set()

    def startTest(self, test):
        super().startTest(test)
        self.started.add(test.id())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("words", nargs="*", help="run only the cases with one in their name")
    parser.add_argument("--slow", action="store_true", help="run the slow cases, not the others")
    parser.add_argument("--gtest_output", metavar="xml:FILE")
    arguments = parser.parse_intermixed_args()
    loader = unittest.TestLoader()
    found = cases_in(loader.discover(arguments.folder, "*_test.py"))
    if loader.errors:
        sys.exit("\n".join(loader.errors))
    cases = [
        case
        for case in found
        if is_slow(case) == arguments.slow
        and any(word in case.id() for word in arguments.words or [""])
    ]
    runner = unittest.TextTestRunner(verbosity=2, resultclass=Result)
    result = runner.run(unittest.TestSuite(cases))
    if arguments.gtest_output:
        write_report(cases, result, arguments.gtest_output.removeprefix("xml:"))
    if not cases:
        print("no case was chosen", file=sys.stderr)
        return 77 if arguments.slow and not arguments.words else 1
    return 0 if result.wasSuccessful() else 1


if __name__ == "__main__":
    sys.exit(main())
