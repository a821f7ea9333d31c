apiVersion: v2
name: corepair
description: Places VMs so that strangers never share a CPU core and few threads are wasted for it
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
