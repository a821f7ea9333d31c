# The browser that the dashboard is tested in.
apt_install chromium fonts-dejavu-core
