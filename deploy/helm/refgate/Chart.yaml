apiVersion: v2
name: refgate
description: Holds Pods and Jobs until their Secrets and ConfigMaps are confirmed readable
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [admission, webhook, scheduling-gates, secrets, configmaps]
