"""The server side of the node agents: enrolment, policy, reports, adoption and posture."""
