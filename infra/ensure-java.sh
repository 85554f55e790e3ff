#!/bin/sh
# Spark needs Java 17 or newer. Install the system's package where that needs no password, else say how.
has_java() {
    version=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.*version "\([0-9]*\).*/\1/p')
    [ "${version:-0}" -ge 17 ]
}
has() { command -v "$1" >/dev/null; }

has_java && exit 0
if has apt-get; then
    install="apt-get update && { apt-get install -y openjdk-17-jre-headless || apt-get install -y default-jre-headless; }"
elif has dnf; then
    install="dnf install -y java-21-openjdk-headless"
elif has pacman; then
    install="pacman -S --noconfirm jre21-openjdk-headless"
else
    echo "Spark needs Java 17 or newer. On macOS: brew install --cask temurin@21" >&2
    exit 1
fi
if [ "$(id -u)" = 0 ]; then
    sh -c "$install"
elif sudo -n true 2>/dev/null; then
    sudo sh -c "$install"
fi
has_java && exit 0
echo "Spark needs Java 17 or newer${JAVA_HOME:+, and JAVA_HOME names $JAVA_HOME}. Run: sudo sh -c '$install'" >&2
exit 1
